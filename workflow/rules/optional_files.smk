# Only some studies or runs have these files, so the rules that write them cannot declare them. These
# rules run nothing, and let each file be asked for by its path.


rule prepared_file:
    input:
        rules.prepare.output.manifest,
    output:
        RESULTS / r"data/{data,\w+}/{file,[\w-]+\.npy|tokenizer\.json}",


rule imported_file:
    input:
        rules.model.output.graph,
    output:
        RESULTS / r"data/models/{model}/{file,import\.json|traces\.json|start-\w+\.safetensors}",


rule evaluated_file:
    input:
        rules.evaluate.output.scores,
    output:
        RUN / r"{file,mistakes\.npy|predictions\.npy}",


rule table:
    input:
        rules.report.output.page,
    output:
        RESULTS / r"{file,timing\.csv|tables/[^/]+}",
