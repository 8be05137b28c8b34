"""The 88 measures of eGeMAPS, as openSMILE names and orders them."""


def _each(names: str, *statistics: str) -> list[str]:
    return [f"{name}_{s}" for name in names.split() for s in statistics or ("amean", "stddevNorm")]


def _voiced(names: str, *statistics: str) -> list[str]:
    return _each(" ".join(f"{name}_sma3nz" for name in names.split()), *statistics)


_CONTOUR = (
    *("amean", "stddevNorm", "percentile20.0", "percentile50.0", "percentile80.0", "pctlrange0-2"),
    *("meanRisingSlope", "stddevRisingSlope", "meanFallingSlope", "stddevFallingSlope"),
)
_SPECTRUM = "alphaRatio{0} hammarbergIndex{0} slope{0}0-500 slope{0}500-1500 spectralFlux{0}"
EGEMAPS_COLUMNS = (
    *_each("F0semitoneFrom27.5Hz_sma3nz loudness_sma3", *_CONTOUR),
    *_each("spectralFlux_sma3 mfcc1_sma3 mfcc2_sma3 mfcc3_sma3 mfcc4_sma3"),
    *_voiced("jitterLocal shimmerLocaldB HNRdBACF logRelF0-H1-H2 logRelF0-H1-A3"),
    *_voiced(" ".join(f"F{n}frequency F{n}bandwidth F{n}amplitudeLogRelF0" for n in (1, 2, 3))),
    *_voiced(_SPECTRUM.format("V") + " mfcc1V mfcc2V mfcc3V mfcc4V"),
    *_voiced(_SPECTRUM.format("UV"), "amean"),
    *("loudnessPeaksPerSec", "VoicedSegmentsPerSec", "MeanVoicedSegmentLengthSec"),
    *("StddevVoicedSegmentLengthSec", "MeanUnvoicedSegmentLength", "StddevUnvoicedSegmentLength"),
    "equivalentSoundLevel_dBp",
)
