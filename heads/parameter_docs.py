"""The documentation of the parameters that several public functions share."""

import inspect
from collections.abc import Callable
from string import Template

_EVALUATION_PARAMETERS = """\
store : str or PathLike
    The store that holds the features and labels.
target : str
    The label column to predict, or a condition such as `"phq9 >= 10"` for a binary target.
recode : str, list of str or dict, optional
    Rename or merge the target's classes, as in `"MDD=depressed,HC=control"`. A class with an
    empty new name is excluded.
where : str, optional
    Use only the segments that match this filter, such as `"task == interview"`.
test_where : str, optional
    Test once on the speakers who match this filter, such as `"site == B"`, and train on the
    rest. It replaces `folds`, `repeats` and `split`.
split : {"speaker", "segment"}
    What the training and test sets keep apart. With `"segment"`, speakers overlap, as in much
    published work, and a speaker-disjoint score is reported too.
folds : int or str
    A number of folds; `"loso"`, to leave out one speaker at a time; a column such as `"site"`;
    or the ratios of a single split, such as `"8:1:1"`.
repeats : int, optional
    How often cross-validation is repeated with different folds. The default is 3 for a k-fold
    sweep of at most 200 speakers and 5,000 segments, and otherwise 1.
unit : str or list of str, optional
    What gets one prediction: `"speaker"`, `"segment"`, or columns such as `"visit"`.
missing : str, float or list, optional
    The codes that mark a missing label, such as `-999` or `"phq9=99"`; or `"none"`.
stratify : str, optional
    The column by which the folds are stratified. The default is the target.
kind : {"classes", "ordered", "numeric"}, optional
    The type of the target. By default it is inferred from its values.
order : str or list, optional
    The classes of an ordered target, lowest first, such as `"mild,moderate,severe"`.
positive : str, optional
    The positive class of a binary target.
sensitivity : float, optional
    Select a decision threshold that reaches this sensitivity, such as 0.9, on the validation
    speakers.
prevalence : float, optional
    The prevalence at which predictive values are computed. The default is the test set's.
balance : bool
    Give each class the same total weight in training.
by : str or list of str, optional
    Also score each subgroup of these columns, such as `"gender,site"`.
robustness : bool
    Also score the test speakers under a telephone band, reverberation, noise and compression.
    This encodes their audio again.
seed : int
    The seed of the folds, the training and the bootstrap.
device : str
    Where torch runs: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`."""

_SWEEP_PARAMETERS = """\
model : str or list of str, optional
    The feature sets to compare. The default is every pretrained one that covers the segments.
heads : str or list, optional
    The heads to compare: any of ridge, lda, logistic, svm, knn, forest, linear, mlp, weighted
    and attention. `sweep` also accepts scikit-learn estimators. By default, ridge and lda run
    on every layer, and the others on the layer that each fold selects, until they clearly lose.
    A head that is named runs in full, and without `layers` also on the all-layers input.
layers : int, str or list, optional
    The layers to compare. `"6,8"`, `"0-3"` and `"all"` are tried one at a time; `"2+6"`,
    `"0:10"` and a nested list are concatenated. A negative index counts from the last layer.
pooling : str or list of str, optional
    The statistics that pool a layer over time: any of mean (the default), max and std, or a
    concatenation such as `"mean+std"`.
side_by_side : str, optional
    A column such as `"task"`. Each unit's input concatenates its mean features for each value of
    that column. A unit without one of the values is excluded and counted. Only for `sweep`.
per_speaker : bool
    Standardize the features within each speaker.
covariates : str or list of str, optional
    Test what the audio adds to these columns, such as `"age,gender"`.
ablate : str or list of str, optional
    Refit without each subgroup of these columns, and on that subgroup alone.
permutations : int
    Repeat the whole procedure this often on permuted labels, for a p-value. At most 10,000.
learning_curve : bool
    Also refit on smaller subsets of the training speakers.
augment : bool
    Also train on the augmented copies that `extract` stored.
out : str or PathLike, optional
    The directory in which to create the run's directory. The default is inside the store."""


def insert_parameter_docs[F: Callable[..., object]](function: F) -> F:
    """Expand `$evaluation_parameters` and `$sweep_parameters` in the docstring of `function`."""
    if function.__doc__:  # None under python -OO
        function.__doc__ = Template(inspect.cleandoc(function.__doc__)).substitute(
            evaluation_parameters=_EVALUATION_PARAMETERS, sweep_parameters=_SWEEP_PARAMETERS
        )
    return function
