"""Looks at a planned step from outside: views, estimates, exports and checks. Training never imports it."""
