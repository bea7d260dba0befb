"""What lowering adds for a GPU: shared memory, sums across threads, pipelines, barriers and wide accesses."""
