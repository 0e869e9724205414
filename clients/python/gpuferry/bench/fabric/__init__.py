"""`gpuferry check-fabric`: test every rail and every pair of GPUs between two nodes."""
