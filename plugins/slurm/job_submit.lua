-- Installed by `gputrim slurm install`, which overwrites it. Put the site's own rules in
-- job_submit.site.lua beside this file: they run first, and edits take effect at once.
--
-- This file holds no policy. It shows each GPU job to gputrim's submit process and makes the
-- edits that come back. On any trouble the job passes unchanged.

local SITE_SCRIPT = @SITE_SCRIPT@
local SOCKET = @SUBMIT_SOCKET@
local TIMEOUT_S = @TIMEOUT_S@
local PAUSE_S = @PAUSE_S@
local MAX_REQUEST_BYTES = @MAX_REQUEST_BYTES@
local MAX_VARIABLES = 300 -- each look-up reads the whole environment

local GPU_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" }
local OTHER_FIELDS = {
    "user_id", "user_name", "name", "account", "default_account", "partition", "qos",
    "reservation", "features", "req_nodes", "exc_nodes", "work_dir", "array_inx",
    "het_job_offset", "requeue", "shared", "time_limit", "min_nodes", "max_nodes",
    "num_tasks", "ntasks_per_node", "sockets_per_node", "ntasks_per_tres", "cpus_per_task",
    "min_cpus", "pn_min_cpus", "min_mem_per_node", "min_mem_per_cpu", "cpus_per_tres",
    "mem_per_tres", "tres_bind", "tres_freq", "pn_min_tmp_disk", "cores_per_socket",
    "threads_per_core", "ntasks_per_socket", "batch_features", "extra", "script",
}
local NUMBERS = { min_nodes = true, max_nodes = true, min_cpus = true, pn_min_cpus = true,
    cpus_per_task = true, min_mem_per_node = true }

local has_socket, socket = pcall(require, "socket")
local has_unix, unix = pcall(require, "socket.unix")
if not (has_socket and has_unix) then
    slurm.log_error("gputrim: lua-socket is not installed, so jobs pass unchanged")
end

---- The site's own script ----

local ours = {}
local site = {}
local site_source

local function expose(functions)
    slurm_job_submit, slurm_job_modify = functions.submit, functions.modify
end

-- Slurm watches only this file, so the site's is compared on each call. As in Slurm, a version
-- that does not load leaves the previous one in force. Returns what went wrong, if anything.
local function refresh_site()
    local file = io.open(SITE_SCRIPT)
    if not file then return end
    local source = file:read("*a")
    file:close()
    if source == site_source then return end
    site_source = source
    expose({})
    local loaded, problem = pcall(dofile, SITE_SCRIPT)
    if loaded and slurm_job_submit and slurm_job_modify then
        site = { submit = slurm_job_submit, modify = slurm_job_modify }
        problem = nil
    elseif loaded then
        problem = SITE_SCRIPT .. " must define slurm_job_submit and slurm_job_modify"
    end
    expose(ours)
    return problem
end

-- The site's functions hold the global names while they run, since one may call the other.
local function run_site(name, ...)
    local problem = refresh_site()
    if problem then slurm.log_error("%s; keeping the previous version", tostring(problem)) end
    if not site[name] then return slurm.SUCCESS end
    expose(site)
    local ran, result = pcall(site[name], ...)
    expose(ours)
    if not ran then error(result, 0) end
    return result
end

---- Asking the submit process ----

local paused_until = 0

local function wants_gpu(job)
    for _, name in ipairs(GPU_FIELDS) do
        local value = job[name]
        if value and (value:find("gpu", 1, true) or value:find("shard", 1, true)) then
            return true
        end
    end
    return false
end

-- Names and values separated by NUL, which no C string contains. The environment cannot be
-- listed, so it is looked up by the names that the script uses.
local function describe(job)
    local parts, bytes = {}, 0
    local function add(name, value)
        if value == nil then return end
        if type(value) == "number" then value = string.format("%.0f", value) end
        parts[#parts + 1], parts[#parts + 2] = name, value
        bytes = bytes + #name + #value + 2
    end
    for _, name in ipairs(GPU_FIELDS) do add(name, job[name]) end
    for _, name in ipairs(OTHER_FIELDS) do add(name, job[name]) end
    local script, argv = job.script, job.argv
    for index = 0, argv and job.argc - 1 or -1 do
        if bytes > MAX_REQUEST_BYTES then return nil end
        add("argv " .. index, argv[index])
    end
    if script and bytes <= MAX_REQUEST_BYTES then
        local environment, seen, names = job.environment, {}, 0
        for name in script:gmatch("%${?([%a_][%w_]*)") do
            if not seen[name] then
                seen[name], names = true, names + 1
                if names > MAX_VARIABLES or bytes > MAX_REQUEST_BYTES then return nil end
                add("env " .. name, environment[name])
            end
        end
    end
    if bytes > MAX_REQUEST_BYTES then return nil end
    return table.concat(parts, "\0")
end

local connection

-- After any trouble the connection is dropped, so that a late reply is never read as the next.
local function attempt(request, deadline)
    local function step(method, argument)
        connection:settimeout(math.max(deadline - socket.gettime(), 0), "t")
        return connection[method](connection, argument)
    end
    local result, problem = true, nil
    if not connection then
        connection = assert((unix.stream or unix)())
        result, problem = step("connect", SOCKET)
    end
    if result then result, problem = step("send", #request .. "\n" .. request) end
    if result then result, problem = step("receive", "*l") end
    if not result then
        connection:close()
        connection = nil
    end
    return result, problem
end

local function exchange(request)
    local deadline, was_open = socket.gettime() + TIMEOUT_S, connection ~= nil
    local reply, problem = attempt(request, deadline)
    if was_open and not reply and problem ~= "timeout" then -- the process has been restarted
        reply, problem = attempt(request, deadline)
    end
    -- A dead process refuses at once. A hung one would stall the controller on every job.
    if problem == "timeout" then
        paused_until = os.time() + PAUSE_S
        slurm.log_info("gputrim: no answer in time; jobs pass unchanged for %s s", PAUSE_S)
    end
    return reply
end

local function paused()
    local left_s = paused_until - os.time()
    return left_s > 0 and left_s <= PAUSE_S -- more is left only if the clock was set back
end

local function consult(job)
    if not (has_socket and has_unix) or paused() or not wants_gpu(job) then return end
    if job.cron_job then return end -- scrontab requeues its jobs by rules of its own
    local request = describe(job)
    local reply = request and exchange(request)
    if not reply then return end

    -- Slurm keeps the edits made before an error, so nothing is assigned until all is read.
    local edits = {}
    for name, value in reply:gmatch("([%w_]+)=([^\t]*)") do
        edits[name] = NUMBERS[name] and assert(tonumber(value)) or value
    end
    local notice, marker, trimmed_from = edits.notice, edits.marker, edits.trimmed_from
    edits.notice, edits.marker, edits.trimmed_from = nil, nil, nil
    if marker then
        local comment = job.admin_comment
        job.admin_comment = comment and comment ~= "" and comment .. " " .. marker or marker
    end
    if trimmed_from then
        job.environment.GPUTRIM_TRIMMED = "1"
        job.environment.GPUTRIM_ASKED_GPUS = trimmed_from
    end
    for name, value in pairs(edits) do job[name] = value end
    if notice then slurm.log_user("%s", notice) end
end

---- What Slurm calls ----

-- A site's script may copy a user's words into AdminComment. They must not pass for a marker.
local function defuse(job)
    local comment = job.admin_comment
    if comment and comment:find("gputrim:", 1, true) then
        job.admin_comment = (comment:gsub("gputrim:", "gputrim "))
    end
end

function ours.submit(job, partitions, uid)
    local ran, result = pcall(run_site, "submit", job, partitions, uid)
    defuse(job)
    if not ran then error(result, 0) end
    if (tonumber(result) or slurm.SUCCESS) == slurm.SUCCESS then -- as Slurm reads it
        local done, problem = pcall(consult, job)
        if not done then slurm.log_error("gputrim: %s", tostring(problem)) end
    end
    return result
end

-- gputrim's own updates move a job between the request that the site accepted and a part of it.
-- A site rule that refused one would lose a rerun. An owner's edit is left as it is: the rest of
-- gputrim goes by what the job holds, and lets go of a job whose GRES is not what it gave.
function ours.modify(update, job, partitions, uid)
    if uid == 0 and (update.admin_comment or ""):find("gputrim:", 1, true) then
        return slurm.SUCCESS
    end
    if update.requeue == 0 and (job.admin_comment or ""):find("gputrim:trimmed", 1, true) then
        slurm.log_user("gputrim: this job was trimmed, and cannot be rerun without Requeue=1")
    end
    return run_site("modify", update, job, partitions, uid)
end

local problem = refresh_site()
if problem then error(problem, 0) end
expose(ours)
return slurm.SUCCESS
