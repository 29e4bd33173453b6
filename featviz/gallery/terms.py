"""The glossary. Each term has this one meaning, on the pages and in the manual."""

TERMS = {
    "unit": "A part of a network that gives each picture one number, such as a channel or a class.",
    "layer": "One step of a network. Early ones see edges and colours, and late ones things.",
    "channel": "One of a layer's detectors. It looks for the same pattern at every position.",
    "neuron": "One channel at one position.",
    "activation": "How strongly a unit responds. Each unit has a scale of its own.",
    "drawn picture": "An image that was changed, step by step, until a unit responded strongly.",
    "crop": "The part of a real photo that drives a unit.",
    "exemplars": "The real photos on which a unit is strongest and weakest.",
    "method": "A way to draw. The default, pyramid, starts small and enlarges the picture twice.",
    "run": "The results of one task, for one model and one set of settings.",
    "circuit": "The earlier units that a unit is made of, and the later ones that it feeds.",
    "concept": "A thing that a layer sees in many photos, such as petals or a date stamp.",
    "shortcut": "Something that a model relies on, although it only happens to go with a class.",
    "suspect": "A part or a property of a class's photos that an audit has put to the test.",
    "receptive field": "The part of the picture that one neuron can see.",
    "held-out photos": "Photos that took no part in finding a result, and so can test it.",
    "correlation": "How well two things rise and fall together: 1 is perfectly, 0 not at all.",
}
# The badges on a unit. A unit without any is "ok".
FLAGS = {
    "fragile": "A small shift or turn of its picture takes away most of the response.",
    "silent": "It never got above zero, so nothing after it would notice.",
    "dead": "Nothing that was tried changed it.",
    "failed": "It couldn't be computed. Its view says why.",
    "unoptimized": "No step was taken, so this is only the noise at the start.",
    "duplicate": "Another channel of its layer responds almost alike.",
    "mixed": "Its best photos fall into unrelated groups, so it may stand for several things.",
    "weak": "Photos guided its picture, but it prefers many of them to that.",
    "astray": "Photos guided its picture, and other units respond more to that.",
    "copy": "Its picture nearly copies one of the photos that guided it.",
}
