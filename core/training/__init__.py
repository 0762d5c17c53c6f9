"""The one trainer: the task's interface, the set-up of a run, its loop, one step, and reporting."""
