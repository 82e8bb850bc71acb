"""What each route takes and answers. A module holds the shapes and the steps of one family of routes."""
