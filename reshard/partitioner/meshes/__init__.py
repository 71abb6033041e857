"""A program runs on one mesh. These files deal with other meshes, and with splitting its axes."""
