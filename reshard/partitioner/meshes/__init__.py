"""Chooses the one mesh that a program runs on, and brings layouts from other meshes onto it."""
