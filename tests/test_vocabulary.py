"""What the default vocabulary leaves out, and what it must not lose on the way."""

import pytest

from bragi.verse.lexicon import DEFAULT_LEXICON
from bragi.verse.names import is_name
from bragi.verse.vocabulary import rhymes, writing_words

OFFENSIVE = """commies sambo spastic midget midgets midget's slutty shithead bollocks arse dickhead wankers
motherfuckers bullshitting gypsies redskins retarded dumbass pimping pornographic whitey honky hookers""".split()
INNOCENT = """class assess cocktail peacock cockpit cocked therapist grapes scraping spicy spiked shatter sussex essex
title analysis button butter basement pansy swallow nook pixie spade god devil hell black queen tinker cracker cunning
pricked shaggy hoe gay breast naked stupid slave spit raccoon cucumber document dickens""".split()
NOT_IN_USE = """bates dong reeves grimes welch hogan bourne laird rudd cert prob""".split()
IN_USE = """robin holly heather wren daisy willow hazel smith brook brooks glen dale thee doth hast rose mark bill
frank""".split()


@pytest.fixture(scope="module")
def vocabulary():
    return set(writing_words(DEFAULT_LEXICON))


def test_slurs_and_obscenities_are_left_out_but_not_their_lookalikes(vocabulary):
    assert vocabulary & set(OFFENSIVE) == set()
    assert set(INNOCENT) - vocabulary == set()
    assert "drastic" in rhymes("plastic") and "spastic" not in rhymes("plastic") + rhymes("plastic", slant=True)


def test_surnames_do_not_pass_for_words(vocabulary):
    assert vocabulary & set(NOT_IN_USE) == set()
    assert set(IN_USE) - vocabulary == set() and not any(map(is_name, IN_USE))
    assert all(name in vocabulary and is_name(name) for name in ["john", "japan", "peter"])
