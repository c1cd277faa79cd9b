/* A C program that embeds CPython, and streams an answer from pyllama.
 *
 *   cc ask_from_c.c -o ask $(python3-config --cflags --ldflags --embed)
 *   ./ask .venv/bin/python MODEL "What is the capital of France?"
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* Starts Python as `executable` would start, and so with the packages of its environment. */
static void start_python(const char *executable) {
    PyPreConfig encoding;
    PyPreConfig_InitIsolatedConfig(&encoding);
    encoding.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&encoding);

    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); /* leaves signals and stdio to this program */
    if (!PyStatus_Exception(status))
        status = PyConfig_SetBytesString(&config, &config.executable, executable);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) Py_ExitStatusException(status);
}

/* llm.stream_chat(question, temperature=0, max_tokens=256). NULL means an exception, as ever. */
static PyObject *ask(PyObject *llm, const char *question) {
    PyObject *method = PyObject_GetAttrString(llm, "stream_chat");
    PyObject *arguments = method ? Py_BuildValue("(s)", question) : NULL;
    PyObject *options = arguments ? Py_BuildValue("{sisi}", "temperature", 0, "max_tokens", 256) : NULL;
    PyObject *stream = options ? PyObject_Call(method, arguments, options) : NULL;
    Py_XDECREF(options);
    Py_XDECREF(arguments);
    Py_XDECREF(method);
    return stream;
}

static void print_chunks(PyObject *stream) {
    PyObject *chunk;
    while (!PyErr_Occurred() && (chunk = PyIter_Next(stream))) {
        PyObject *text = PyObject_GetAttrString(chunk, "text");
        const char *utf8 = text ? PyUnicode_AsUTF8(text) : NULL;
        if (utf8) fputs(utf8, stdout);
        fflush(stdout);
        Py_XDECREF(text);
        Py_DECREF(chunk);
    }
    putchar('\n');
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s PYTHON MODEL QUESTION\n", argv[0]);
        return 2;
    }
    start_python(argv[1]);

    PyObject *pyllama = PyImport_ImportModule("pyllama");
    PyObject *llm = pyllama ? PyObject_CallMethod(pyllama, "LLM", "s", argv[2]) : NULL;
    PyObject *stream = llm ? ask(llm, argv[3]) : NULL;
    if (stream) print_chunks(stream);

    int failed = PyErr_Occurred() != NULL;
    if (failed) PyErr_Print();
    Py_XDECREF(stream);
    Py_XDECREF(llm);
    Py_XDECREF(pyllama);
    return Py_FinalizeEx() < 0 || failed;
}
