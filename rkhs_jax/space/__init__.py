"""Functions of the Hilbert space, their evaluation and their geometry."""
