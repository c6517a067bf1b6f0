"""The study, the budget, the Pareto front and the gate."""
