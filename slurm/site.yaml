# What every job on one cluster needs. Copy this file, edit it, and name it with --site FILE or in QMTL_SITE.
# Each key is a long option of `qmtl submit` or of sbatch, and the command line overrides it.
partition: gpu
account: my-project
time: 4:00:00
cpus-per-task: 8
setup:  # shell lines, run before any that the command line adds
  - export QMTL_CACHE=/scratch/$USER/qmtl HF_HOME=/scratch/$USER/huggingface
  - module load apptainer
program: apptainer exec --nv /projects/my-project/qmtl.sif qmtl  # leave this out to use the qmtl that submits the job
# exclusive: true  # an option that takes no value
