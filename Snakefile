include: "workflow/Snakefile"


# A Snakefile with no rule of its own would run nothing.
rule default:
    default_target: True
    input:
        rules.all.input,
