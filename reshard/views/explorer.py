"""`explore`: a notebook widget for trying placements and watching the plan change."""

from __future__ import annotations

import html
from collections.abc import Callable, Sequence
from typing import Any

from reshard.hardware.options import Options, options_or_default
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial, ReduceType
from reshard.layout.spec import TensorSpec, with_layout
from reshard.layout.text import parse_placements
from reshard.planner.plan import plan_move
from reshard.views.dispatch import html_of


def explore(
    shape: Sequence[int],
    mesh: ProcessMesh,
    *,
    dtype: Any = "float32",
    options: Options | None = None,
) -> Any:
    """Return an ipywidgets widget that draws two layouts of a tensor and the plan between them.

    Each mesh axis has a menu of placements, and a text box takes any layout. It needs no devices.
    """
    try:
        import ipywidgets  # type: ignore[import-untyped]
    except ImportError:
        raise ImportError(
            'explore needs ipywidgets. Run pip install ".[notebook]" in the reshard checkout.'
        ) from None
    if not isinstance(mesh, ProcessMesh):
        raise TypeError(f"Got {mesh!r} as the mesh. Wrap process ids in ProcessMesh(...).")
    whole, chosen = TensorSpec(shape, dtype, replicated(mesh)), options_or_default(options)
    plan = ipywidgets.HTML()

    def replan() -> None:
        if source.spec is None or target.spec is None:
            plan.value = _notice("There is no plan until both layouts are possible.")
            return
        try:
            plan.value = html_of(plan_move(source.spec, target.spec, chosen))
        except ValueError as error:
            plan.value = _notice(str(error))

    rest = ["R"] * (mesh.ndim - 1)
    first, last = ("S0", f"S{whole.ndim - 1}") if whole.ndim else ("R", "R")
    source = _LayoutPanel(ipywidgets, "Source", whole, [first, *rest], replan)
    target = _LayoutPanel(ipywidgets, "Target", whole, [*rest, last], replan)
    replan()
    # With the controls together and the plan next, a choice and its effect fit on one screen.
    return ipywidgets.VBox([source.controls, target.controls, plan, source.view, target.view])


class _LayoutPanel:
    """The controls and the picture of one layout. The text box holds it; the menus edit that."""

    spec: TensorSpec | None

    def __init__(
        self,
        widgets: Any,
        name: str,
        whole: TensorSpec,
        placements: Sequence[str],
        on_change: Callable[[], None],
    ) -> None:
        self._name, self._whole, self._on_change, self._following = name, whole, on_change, False
        self._placements = list(placements)
        """The last that had one placement for each axis."""
        self._choices = ["R", *(f"S{dim}" for dim in range(whole.ndim))]
        self._choices += [str(Partial(kind)) for kind in ReduceType]
        spacing = {"width": "auto", "margin": "2px 2px 2px 16px"}
        fitted = {"style": {"description_width": "initial"}, "layout": spacing}
        self._menus = [
            widgets.Dropdown(options=self._choices, value=placement, description=axis, **fitted)
            for axis, placement in zip(whole.process_mesh.dim_names, placements, strict=True)
        ]
        self._text = widgets.Text(
            ",".join(placements), description="or type", continuous_update=False
        )
        self._reason, self.view = widgets.HTML(), widgets.HTML()
        label = widgets.Label(name, style={"font_weight": "bold"}, layout={"width": "4em"})
        line = widgets.HBox([label, *self._menus, self._text], layout={"flex_flow": "row wrap"})
        self.controls = widgets.VBox([line, self._reason])
        self._draw()
        self._text.observe(self._typed, "value")
        for menu in self._menus:
            menu.observe(self._picked, "value")

    def _picked(self, _: object) -> None:
        if not self._following:
            pairs = zip(self._menus, self._placements, strict=True)
            self._text.value = ",".join(menu.value or last for menu, last in pairs)

    def _typed(self, _: object) -> None:
        if not self._text.value.strip():
            self._text.value = ",".join(self._placements)
            return
        self._draw()
        self._on_change()

    def _draw(self) -> None:
        # Text that gives the menus nothing leaves them blank. Then any pick is a change, which a
        # menu reports, even that of the placement that it had.
        shown: Sequence[str | None] = [None] * len(self._menus)
        try:
            placements = parse_placements(self._text.value)
            if len(placements) == len(self._menus):
                shown = self._placements = list(map(str, placements))
            self.spec = with_layout(
                self._whole, TensorDistAttr(self._whole.process_mesh, placements)
            )
        except ValueError as error:
            self.spec, self._reason.value, self.view.value = None, _notice(str(error)), ""
        else:
            self._reason.value = ""
            self.view.value = f"<b>{self._name}</b>{self.spec._repr_html_()}"
        self._follow(shown)

    def _follow(self, placements: Sequence[str | None]) -> None:
        """Set the menus to what was typed, without their writing it back."""
        self._following = True
        for menu, placement in zip(self._menus, placements, strict=True):
            if placement and placement not in menu.options:
                menu.options = [*self._choices, placement]
            menu.value = placement
        self._following = False


def _notice(words: str) -> str:
    style = "border-left:4px solid #d55e00;padding:2px 8px;line-height:1.4;overflow-wrap:anywhere"
    return f'<div role="alert" class="mathjax_ignore" style="{style}">{html.escape(words)}</div>'
