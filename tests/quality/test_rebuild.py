"""The maintainers' tool that builds the shipped model."""

from scantrial.quality.model import SHIPPED, QualityModel
from tools.rebuild_quality import pretraining
from tools.rebuild_quality.build import rebuild_quality


def test_one_call_rebuilds_all_that_is_shipped(heads, tmp_path, monkeypatch):
    # A few steps from nothing would give no ruler, so the noise network gets a head start.
    monkeypatch.setattr(
        pretraining, "GdnNetwork", lambda: QualityModel.load().noise_network.requires_grad_()
    )
    rebuild_quality(tmp_path, [heads.folder], effort=0.0002)
    assert all((tmp_path / file.relative_to(SHIPPED)).exists() for file in SHIPPED.rglob("*"))
    model = QualityModel.load(tmp_path)
    assert model.fingerprint != QualityModel.load().fingerprint
    assert set(model.card.scans) == {member.scan.fingerprint for member in heads.members}
