"""From a chain of pipes to each share's stream. Planning reads metadata at most, and never communicates."""
