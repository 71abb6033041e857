"""SVG, HTML and ASCII pictures, drawn from the plain data in `model`.

It knows no other part of the package but `utils`. `reshard.views` gives it that data.
"""
