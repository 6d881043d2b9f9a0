"""What rewrites are written with: subgraph edges, weights in bodies, wraps and names."""
