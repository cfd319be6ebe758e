"""Running users' Python: in the rank's process, or in workers that live across epochs."""
