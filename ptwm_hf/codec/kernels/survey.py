"""Looks at a sample of a tensor, and fits a tiered code to it. One call, as Python is too slow per tensor."""

from typing import Any

from ptwm_hf.codec.jobs import FITTED_TIERS, MAX_WIDTH, Findings, Survey
from ptwm_hf.codec.language.memory import fill, get32, get64, prefetch, put8, put32, put64, reader, routine

_RANKED = FITTED_TIERS * ((1 << MAX_WIDTH) - 1)
_COUNTS, _KEYS, _REMAINING = 0, 1024, 2048  # in scratch
_VARYING, _ALWAYS, _ZEROS, _REPEATS, _BITS, _WIDTHS = range(len(Findings._fields))
_TIER_COST = 16  # symbols' worth, for a tier's palette and padding


@routine
def _rank(count: int, palette: int, scratch: int) -> None:
    """List the commonest symbols, and how many of the sample remain after each. Ties go to the nearest."""
    mode = 0
    for symbol in range(256):
        if get32(scratch + _COUNTS, symbol) > get32(scratch + _COUNTS, mode):
            mode = symbol
    for symbol in range(256):
        seen = get32(scratch + _COUNTS, symbol)
        put32(scratch + _KEYS, symbol, min(seen, 0xFFFF) << 16 | (255 - abs(symbol - mode)) << 8 | symbol)
    for rank in range(_RANKED):
        best = 0
        for symbol in range(256):
            best = max(best, get32(scratch + _KEYS, symbol))
        put32(scratch + _KEYS, best & 255, 0)
        put8(palette, rank, best)
        put64(scratch + _REMAINING, rank, count + _TIER_COST)
        count -= get32(scratch + _COUNTS, best & 255)
    put64(scratch + _REMAINING, _RANKED, count + _TIER_COST)


@routine
def _choose_widths(findings: int, scratch: int) -> None:
    """Try every shape of tree. Widths are packed a byte each, tier 0 lowest."""
    best = 1 << 62
    for shape in range(MAX_WIDTH**FITTED_TIERS):
        bits = ahead = widths = 0
        for tier in range(FITTED_TIERS):
            width = shape % MAX_WIDTH + 1
            bits += width * get64(scratch + _REMAINING, ahead)
            shape, ahead, widths = shape // MAX_WIDTH, ahead + (1 << width) - 1, widths | width << 8 * tier
            total = bits + 8 * get64(scratch + _REMAINING, ahead)
            if total < best:
                best = total
                put64(findings, _BITS, total)
                put64(findings, _WIDTHS, widths)


def surveyor(size: int) -> Any:
    get_word, magnitude = reader(size), (1 << 8 * size - 1) - 1

    @routine
    def survey(job: Survey, item: int, scratch: int) -> int:
        fill(scratch + _COUNTS, 0, 1024)
        ever, always, zeros, repeats = 0, -1, 0, 0
        for run in range(job.runs):
            words = job.words + run * job.step * size
            prefetch(words + 8 * job.step * size)
            prefetch(words + 8 * job.step * size + 64)
            previous = -1
            for i in range(job.run_length):
                word = get_word(words, i)
                ever, always = ever | word, always & word
                zeros, repeats, previous = zeros + (word & magnitude == 0), repeats + (word == previous), word
                symbol = word - job.constant >> job.symbol_shift & job.symbol_mask
                put32(scratch + _COUNTS, symbol, get32(scratch + _COUNTS, symbol) + 1)
        put64(job.findings, _VARYING, ever ^ always)
        put64(job.findings, _ALWAYS, always)
        put64(job.findings, _ZEROS, zeros)
        put64(job.findings, _REPEATS, repeats)
        _rank(job.runs * job.run_length, job.palette, scratch)
        _choose_widths(job.findings, scratch)
        return 0

    return survey
