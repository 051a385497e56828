"""Loss parallelism, and the cross entropy on gathered logits."""
