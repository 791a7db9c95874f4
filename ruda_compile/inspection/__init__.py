"""Views, estimates, exports and checks of a planned step. Training never imports it."""
