"""Draw the README's picture: `python docs/images/plan.py` rewrites plan.svg beside this file."""

from pathlib import Path

import reshard as rs
from reshard.drawing.page import to_svg
from reshard.views.plans import plan_picture

mesh = rs.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])
options = rs.Options(machine=rs.Machine.named("h100"))
plan = rs.plan((8192, 8192), "float32", rs.TensorDistAttr(mesh, "S0,P"), "R,S1", options=options)
SVG = to_svg(plan_picture(plan))

if __name__ == "__main__":
    Path(__file__).with_suffix(".svg").write_text(SVG, "utf-8")
