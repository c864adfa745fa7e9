"""The publications that a report's methods cite."""

_REFERENCES = {
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more "
    "correlated receiver operating characteristic curves: a nonparametric approach. Biometrics "
    "1988;44:837-845.",
    "griswold": "Griswold MA, Jakob PM, Heidemann RM, et al. Generalized autocalibrating partially "
    "parallel acquisitions (GRAPPA). Magn Reson Med 2002;47:1202-1210.",
    "holm": "Holm S. A simple sequentially rejective multiple test procedure. Scand J Stat "
    "1979;6:65-70.",
    "obuchowski": "Obuchowski NA. Nonparametric analysis of clustered ROC curve data. Biometrics "
    "1997;53:567-578.",
    "tango": "Tango T. Equivalence test and confidence interval for the difference in proportions "
    "for the paired-sample design. Stat Med 1998;17:891-908.",
    "wang": "Wang Z, Bovik AC, Sheikh HR, Simoncelli EP. Image quality assessment: from error "
    "visibility to structural similarity. IEEE Trans Image Process 2004;13:600-612.",
    "wilson": "Wilson EB. Probable inference, the law of succession, and statistical inference. "
    "J Am Stat Assoc 1927;22:209-212.",
}


class Bibliography:
    """Numbers references in the order in which one text first cites them."""

    def __init__(self, version: str) -> None:
        software = (
            "The scantrial developers. scantrial: virtual trials of shorter and cheaper MRI scans. "
            f"Version {version} (software)."
        )
        self._references = _REFERENCES | {"scantrial": software}
        self._numbers: dict[str, int] = {}

    def cite(self, key: str) -> str:
        """Return a mark such as "[2]"."""
        return f"[{self._numbers.setdefault(key, len(self._numbers) + 1)}]"

    def list_cited(self) -> list[str]:
        return [f"[{number}] {self._references[key]}" for key, number in self._numbers.items()]
