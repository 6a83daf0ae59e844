"""StringNormalizer serves on a host that has no locale installed."""

import sys

import numpy as np
import pytest

from trtserve.errors import UnsupportedModelError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs glibc's locales")
WORDS = np.array([each.encode() for each in ("The", "ÉCOLE", "Straße", "ДОМ", "TITLE")], object)


@pytest.fixture
def device():
    return "cpu"


def lowering(attributes=""):
    node = f'StringNormalizer<case_change_action="LOWER", stopwords=["the"]{attributes}>'
    return f"g (string[N] x) => (string[M] y) {{y = {node}(x)}}"


@pytest.mark.parametrize(
    ("attributes", "config"),
    [("", {}), (', locale="de_DE.UTF-8"', {}), ("", {"options": {"graph_opt_level": -2}})],
)
def test_it_lowers_letters_of_any_script(host, attributes, config):
    host.add("m", lowering(attributes), **config)
    lowered = host.start().infer("m", x=WORDS).outputs["y"]
    assert [each.decode() for each in lowered] == ["école", "straße", "дом", "title"]


def test_a_locale_with_rules_of_its_own_must_be_installed(host):
    host.add("m", lowering(', locale="tr_XX.UTF-8"'))
    with pytest.raises(UnsupportedModelError, match=r"Install the locale .*tr_XX"):
        host.start()
