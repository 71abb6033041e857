"""Prepared moves and their programs: where plans meet devices."""
