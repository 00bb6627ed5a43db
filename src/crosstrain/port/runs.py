class PortedRun:
    pass
