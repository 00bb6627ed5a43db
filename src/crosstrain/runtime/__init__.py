"""Where jobs run: environments, images, devices, cores and launchers."""
