"""Checks that all hosts make the same call, before any of them communicates.

`agreement` is the way in. It compares `facts` by way of a `rendezvous`, which cannot hang.
"""
