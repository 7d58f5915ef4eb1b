"""Programs as plain data: types, views, instructions and the order between them."""
