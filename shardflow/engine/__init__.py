"""Running one epoch of a plan: agreeing with the other ranks, sorting, and delivering steps."""
