"""Judge the plan that is running, and choose the next one."""
