"""Pipeline parallelism: one traced step as tasks on several meshes, and their order.

`program` is the way in. `dividing/` gives each op a stage and a task, `layouts` has the partitioner
lay each stage out, and `tasks` cuts it into programs. `schedules` orders each stage's tasks,
`simulation` makes one order of all tasks and transfers, and `execution` turns that into actions.
For `auto_parallel`, `borders` shares the layers out and `search` chooses all the rest.
"""
