"""Nine models beyond MLPs, each written for every library and for any shape."""
