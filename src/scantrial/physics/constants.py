"""Constants that modules without torch need too."""

GAMMA_HZ_T = 42.576e6  # the proton's gyromagnetic ratio
RASTER_S = 10e-6  # the spacing of the points of a designed gradient waveform
