"""What is known about each operator: factors, aliasing, scratch and cost."""
