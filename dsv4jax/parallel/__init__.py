"""The mesh, its collectives, and the placement of experts on it."""
