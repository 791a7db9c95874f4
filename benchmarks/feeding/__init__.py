"""How well a step would keep a GPU fed, as far as that shows without one."""
