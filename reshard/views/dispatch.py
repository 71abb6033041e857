"""The text and the picture of each value, drawn by `drawing/` from plain descriptions."""

from __future__ import annotations

from reshard.drawing.meshes import layout_picture, mesh_picture
from reshard.drawing.page import Picture, to_html
from reshard.drawing.tensors import tensor_picture
from reshard.drawing.terminal import mesh_text, tensor_text
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import Plan
from reshard.tensor.dist_tensor import DistTensor
from reshard.utils import display
from reshard.views.layouts import drawn_layout, drawn_mesh, drawn_spec, drawn_tensor
from reshard.views.plans import plan_picture, plan_text


@display.text_of.register(display.Printed)
def text_of(value: object) -> str:
    match value:
        case ProcessMesh():
            return mesh_text(drawn_mesh(value))
        case TensorSpec():
            return tensor_text(drawn_spec(value))
        case DistTensor() if drawn := drawn_tensor(value):
            return tensor_text(drawn)
        case Plan():
            return plan_text(value)
    return repr(value)


def picture_of(value: object) -> Picture | None:
    match value:
        case ProcessMesh():
            return mesh_picture(drawn_mesh(value))
        case TensorDistAttr():
            return layout_picture(drawn_layout(value))
        case TensorSpec():
            return tensor_picture(drawn_spec(value))
        case DistTensor() if drawn := drawn_tensor(value):
            return tensor_picture(drawn)
        case Plan():
            return plan_picture(value)
    return None


@display.html_of.register(display.Pictured)
def html_of(value: object) -> str | None:
    picture = picture_of(value)
    return to_html(picture) if picture else None
