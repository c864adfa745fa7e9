"""An estimate of the RF power that the head absorbs."""

_W_KG_PER_UT2_AT_3T = 0.25


def head_sar_w_kg(b1_rms_ut: float, field_t: float) -> float:
    """Return the head's mean specific absorption rate, 0.25 W/kg (B1rms / uT)^2 (field / 3 T)^2.

    0.25 is the figure for a representative 3 T birdcage head coil in the ISMRM's RF pulse design
    challenge of 2016 (Grissom and Setsompop). A sphere of 9 cm radius and 0.5 S/m in a uniform
    rotating field absorbs sigma (omega B1 R)^2 / (10 rho), which gives 0.26 and the field's square.

    Trust it to a factor of two at 1.5 and 3 T, as the head's size and the transmit coil matter,
    and less at other fields. It says nothing of local SAR. The scanner's own monitor decides.

    Args:
        b1_rms_ut: the root mean square of B1+ over the repetition time.
        field_t: the field strength.
    """
    return _W_KG_PER_UT2_AT_3T * (b1_rms_ut * field_t / 3) ** 2
