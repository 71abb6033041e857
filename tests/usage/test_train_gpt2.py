from examples import train_gpt2 as gpt2


def test_the_tiny_model_trains_as_on_one_device_under_every_set_of_rules(capsys):
    """The example raises unless the logits, the losses and the trained weights all match."""
    gpt2.main(["--tiny"])
    lines = [line.split("losses") for line in capsys.readouterr().out.splitlines()]
    runs = [[*map(float, line[1].split())] for line in lines if len(line) == 2]
    assert [len(losses) for losses in runs] == [5] * (1 + len(gpt2.RULES))
    assert all(losses == sorted(losses, reverse=True) for losses in runs)


def test_tensor_parallelism_only_reduces():
    step, state, tokens = gpt2.distributed(*gpt2.made_up(), 4, gpt2.RULES["tensor"])
    explanation = step.explain(state, tokens)
    assert set(explanation.collectives) == {"psum", "pmax"}
    assert explanation.replicated == ()
