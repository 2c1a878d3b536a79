"""INT8: equalisation, calibration, weight rounding, Q/DQ placement and float fallback."""
