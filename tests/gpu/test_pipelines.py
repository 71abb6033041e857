"""The stages of a pipeline, as the GPU compiler builds them."""

from tests.gpu.test_simulation import run


def test_each_stage_compiles_within_its_stated_peak():
    script = """
    from benchmarks.gpu_pipeline import compiled_peaks

    def loss(layers, x):
        def layer(x, w):
            return x + jax.nn.relu(x @ w["up"]) @ w["down"], None

        return jax.numpy.square(jax.lax.scan(layer, x, layers)[0].astype("float32")).mean()

    def train(layers, x):
        value, grads = rs.microbatched(jax.value_and_grad(loss), 4)(layers, x)
        return jax.tree.map(lambda w, g: w - g / 8, layers, grads), value

    def spec(placements, *shape):
        return rs.TensorSpec(shape, "bfloat16", rs.TensorDistAttr(mesh, placements))

    mesh = rs.ProcessMesh(mesh.mesh, ["pp", "tp"])
    layers = {"up": spec("S0,S2", 8, 4096, 16384), "down": spec("S0,S1", 8, 16384, 4096)}
    args = layers, spec("R,R", 65536, 4096)
    step = rs.pipeline(train, mesh, (rs.like(0), None), donate_argnums=0)
    report = step.explain(*args)
    peaks = zip(report.stages, compiled_peaks(report, step.lower(*args)), strict=True)
    shares = [peak / stage.peak_bytes for stage, peak in peaks]
    assert len(shares) == 2 and all(0.7 < share <= 1 for share in shares), shares
    """
    run(script, count=4)
