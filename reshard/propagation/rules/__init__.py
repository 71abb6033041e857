"""The rule of each primitive: the built-in ones, and those that users register."""
