"""What a true diagnosis of each fault says, in the form that `gallery/diagnoses.py` describes."""

LEAK = "leak first shows"
TABLE = rf"""
BatchNormInTraining ; output of pooled ; training ; {LEAK}
DocumentsOfTheFirstRow ; first row's documents ; packed.*batch > 1 ; {LEAK}
DropoutInEval ; random|dropout
ExpertsOverflow ; output of \S*(expert|mlp|feed|moe) ; ; {LEAK}|rest of the batch
FaintLeak ; faint|below the rounding noise ; ; {LEAK}
LeaksInLongInputs ; ; length > 25[67] ; {LEAK}
NormalisedOverTheBatch ; samples|batch ; batch > 1 ; {LEAK}
OneAheadInTheSecondLayer ; output of \S*\.1\b ; ; {LEAK}
PaddingReplacesTheCausalMask ; ; padding ; {LEAK}
ScaledByLength ; length of the
SeesOnlyItself ; (only|but) itself|no earlier token
UnmaskedInTraining ; ; training ; {LEAK}
CountsIgnoredLabels ; [Ii]gnored.*denominator
MeanOfMeans ; mean of.*rows?'s? means|[Rr]ows weigh
NeverShifted ; not shifted|own label
NoLogSoftmax ; raw logits
ShiftedTwice ; shifted (again|twice)
TargetsCrossRows ; next row ; batch > 1
CacheIsNeverRead ; cache is (ignored|never read)
ChunksAreUnmasked ; cache.*(future|causal) ; split (chunks|every) ; cache
IgnoresPadding ; padding.*(not applied|ignored|hides nothing) ; padding (left|both) ; {LEAK}
LayersShareACache ; cache.*\.1\b ; ; cache
PaddingPoisons ; NaN ; padding (left|both) ; {LEAK}
PositionsFromThePad ; [Pp]ositions ; padding (left|both)
PositionsRestartInTheCache ; [Pp]ositions ; ; cache
StepsForgetPadding ; step sees the padding ; padding left.*split|split.*padding left ; cache
StepsOutgrowTheWindow ; ; length > 12 ; cache
BackwardBreaks ; by accident
BreaksOnOneLength ; by accident
BreaksOnOneSample ; by accident
GPTWithNoMask ; ; ; {LEAK}
KeepMaskBlocks ; padding_mask=block ; ; {LEAK}|If that is intended
LossAlwaysBreaks ; by accident
LossIsDetached ; detached ; loss ; If that is intended
MaskAlwaysBreaks ; by accident
OddNameCountsPadding ; [Pp]ositions ; padding (left|both)
PositionsAreIgnored ; positions.*ignored ; ; If that is intended
RightPaddingIsSeen ; ; padding ; {LEAK}
SecondStepBreaks ; by accident
SmoothsAndShiftsTwice ; shifted (again|twice)
StaticCacheLagsBehind ; [Pp]ositions ; ; cache
StepsMissTheFirstKey ; ; ; cache
TypoInTraining ; by accident
WeightsAreDetached ; detached ; ; If that is intended
"""
