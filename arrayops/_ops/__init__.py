"""The ops. Each has a public function, a planner that checks its arguments, and a portable definition."""
