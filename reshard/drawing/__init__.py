"""Plain index ranges and numbers in, SVG or text out."""
