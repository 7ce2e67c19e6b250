-- Installed by `gputrim slurm install`, and switched off by `gputrim slurm uninstall`.
-- The controller needs this file for as long as JobSubmitPlugins names lua.
function slurm_job_submit() return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end
return slurm.SUCCESS
