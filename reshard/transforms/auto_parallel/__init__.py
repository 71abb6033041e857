"""`auto_parallel`: the whole step is planned, within a budget of memory.

`api` is the way in, and `function` what it returns. `budget` holds a choice to the compiler's
count, `step_search` tries the meshes and the microbatches, `pipeline_search` the stages,
 and `plan_file` saves the choice.
"""
