"""`Publisher` and `Subscriber`: a push from a trainer into a server that is another JAX job.

The publisher runs the first part of the transform, and keeps its values in host memory as a
snapshot. A manifest tells subscribers where the blocks of those values are, and which ops are left
to do. A subscriber asks for the boxes that its devices need, and does those ops.

    trainer:  publisher  split  snapshot  versions  service
    both:     address  channel  data_link  manifest  recipe  trees
    server:   subscriber  pull_plan  streams  landing  boxes  download  connection
"""
