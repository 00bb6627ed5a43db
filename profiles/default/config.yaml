# Snakemake finds this by itself, and it beats --profile key by key. So cores, executor, retries
# and default resources do not belong here.

# The keys in the stamps decide what reruns, and not Snakemake's metadata, which DVC does not carry.
rerun-triggers: [mtime]
rerun-incomplete: true
# The workflow takes a lock of its own, which a kill releases.
nolock: true
# One experiment's failure does not stop the others.
keep-going: true
# It follows the priorities by which frameworks take turns, and starts no solver for each job.
scheduler: greedy
# The workflow reports progress and failures itself, a scheduler's too. --verbose undoes this.
quiet: [rules, host]
