"""From one graph to a graph for each stage, in which every op belongs to a task.

`division` is the way in. `stacks` cuts the stacks of layers. `phases` places the ops of the loop
over microbatches, and `homes` those around it. `tied_gradients` and `weight_gradients` rewrite the
loop, and `stage_graphs` collects what each stage needs.
"""
